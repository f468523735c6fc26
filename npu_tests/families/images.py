"""The choices that operators on signals, images and volumes share."""

FORMATS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


def spatial_lengths(make, rank, most=None):
    """The width, and before it the height and the depth."""
    typical = {"width": 7, "height": 5, "depth": 3}
    names = list(typical)[:rank]
    return [make.length(name, typical[name], least=1, most=most, minor=name == "depth") for name in names][
        ::-1
    ]


def laid_out(make, batch, channels, sizes, formats=None):
    """A shape in either layout, and that layout."""
    data_format = make.choice(formats or FORMATS[len(sizes)], "layout")
    return ((batch, channels, *sizes) if data_format[1] == "C" else (batch, *sizes, channels)), data_format


def image(make, rank, least_batch=0, formats=None):
    batch, channels = make.length("batch", 2, least=least_batch), make.length("channels", least=1)
    return laid_out(make, batch, channels, spatial_lengths(make, rank), formats)


def per_spatial_axis(make, name, options, rank):
    """One number for the last axis; the others have the same, or one of their own."""
    last = make.choice(options, name)
    others = (
        make.choice({"1": 1, "the same": last, "2": 2, "3": 3}, f"other {name}s", minor=True)
        if rank > 1
        else 1
    )
    return [others] * (rank - 1) + [last]


def paddings(make, most, forms):
    """One of Paddle's ways to write a padding, of at most so much on each axis, and its sum on each."""
    form = make.choice(forms, "padding")
    if form in ("SAME", "VALID", "none"):
        return (0 if form == "none" else form), [0] * len(most)
    before = [make.integer(f"padding {at}", 1, 0, each, minor=True) for at, each in enumerate(most)]
    if form == "even":
        return before, [2 * each for each in before]
    after = [make.integer(f"padding after {at}", 2, 0, each, minor=True) for at, each in enumerate(most)]
    return [each for pair in zip(before, after) for each in pair], [sum(pair) for pair in zip(before, after)]

"""One step of each optimizer, in NumPy. Each returns the new parameter, then its new state."""

import numpy as np


def sgd(param, grad, rate):
    return (param - rate * grad,)


def momentum(param, grad, rate, velocity, mu, nesterov=False, decay=0.0, rescale=1.0):
    grad = rescale * grad + decay * param
    velocity = mu * velocity + grad
    return param - rate * (grad + mu * velocity if nesterov else velocity), velocity


def adagrad(param, grad, rate, moment, epsilon):
    moment = moment + grad**2
    return param - rate * grad / (np.sqrt(moment) + epsilon), moment


def adadelta(param, grad, rate, squared_grad, squared_update, rho, epsilon):
    squared_grad = rho * squared_grad + (1 - rho) * grad**2
    update = grad * np.sqrt((squared_update + epsilon) / (squared_grad + epsilon))
    return param - rate * update, squared_grad, rho * squared_update + (1 - rho) * update**2


def rmsprop(param, grad, rate, moment, mean_square, mean_grad, rho, mu, epsilon):
    """Centered if there is a `mean_grad`."""
    variance = mean_square = rho * mean_square + (1 - rho) * grad**2
    if mean_grad is not None:
        mean_grad = rho * mean_grad + (1 - rho) * grad
        variance = mean_square - mean_grad**2
    moment = mu * moment + rate * grad / np.sqrt(variance + epsilon)
    return param - moment, moment, mean_square, mean_grad


def adam(param, grad, rate, first, second, peak, power1, power2, beta1, beta2, epsilon, decay=0.0):
    """AMSGrad if there is a `peak` of the second moment; AdamW if there is a `decay`."""
    first = beta1 * first + (1 - beta1) * grad
    variance = second = beta2 * second + (1 - beta2) * grad**2
    if peak is not None:
        variance = peak = np.maximum(peak, second)
    step = first / (1 - power1) / (np.sqrt(variance / (1 - power2)) + epsilon)
    return param * (1 - rate * decay) - rate * step, first, second, peak, power1 * beta1, power2 * beta2


def adamax(param, grad, rate, first, peak, power, beta1, beta2, epsilon):
    first, peak = beta1 * first + (1 - beta1) * grad, np.maximum(beta2 * peak + epsilon, np.abs(grad))
    return param - rate / (1 - power.item()) * first / peak, first, peak


def decayed_adagrad(param, grad, rate, moment, decay, epsilon):
    moment = decay * moment + (1 - decay) * grad**2
    return param - rate * grad / (np.sqrt(moment) + epsilon), moment


def asgd(param, grad, rate, total, last, count):
    """`total` is the sum of the latest gradients of `count` batches, and `last` this batch's share of it."""
    total = total - last + grad
    return param - rate * total / count.item(), total, grad


def rprop(param, grad, last, rates, bounds, factors):
    """Each element's rate grows while its gradient keeps its sign. After a change, it shrinks and waits."""
    agreement = grad * last
    rates = np.clip(rates * np.select([agreement < 0, agreement > 0], factors, 1), *bounds)
    grad = np.where(agreement < 0, 0, grad)
    return param - np.sign(grad) * rates, grad, rates


def lamb(param, grad, rate, first, second, power1, power2, beta1, beta2, epsilon, decay):
    moved, first, second, _, *powers = adam(
        param, grad, 1, first, second, None, power1, power2, beta1, beta2, epsilon
    )
    step = param - moved.reshape(param.shape) + decay * param
    trust = np.linalg.norm(param.ravel()) / np.linalg.norm(step.ravel()) if decay else 1
    return param - rate * trust * step, first, second, *powers


def lars(param, grad, rate, velocity, mu, coefficient, decay, epsilon):
    size, slope = np.linalg.norm(param.ravel()), np.linalg.norm(grad.ravel())
    rate = rate * coefficient * size / (slope + decay * size + epsilon) if decay else rate
    velocity = mu * velocity + rate * (grad + decay * param)
    return param - velocity, velocity


def ftrl(param, grad, rate, squares, linear, l1, l2, power):
    grown = squares + grad**2
    linear = linear + grad - (grown**-power - squares**-power) / rate * param
    shrunk = np.clip(linear, -l1, l1) - linear
    return shrunk / (grown**-power / rate + 2 * l2), grown, linear

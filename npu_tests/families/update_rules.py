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

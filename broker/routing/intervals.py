from math import sqrt

Z_95 = 1.96


def likely_range(successes: int, attempts: int) -> tuple[float, float]:
    """Wilson's 95% interval for a success rate, which stays honest for a handful of attempts."""
    rate, spread = successes / attempts, Z_95**2 / attempts
    reach = sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max((rate + spread / 2 - reach) / (1 + spread), 0), min((rate + spread / 2 + reach) / (1 + spread), 1)

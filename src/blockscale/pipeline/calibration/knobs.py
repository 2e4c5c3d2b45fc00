import os


def K(name, default):
    return float(os.environ.get("K_" + name, default))

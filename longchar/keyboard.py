"""The letters next to each on a QWERTY keyboard."""

_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_PLACES = {
    key: (row, at + row / 2) for row, keys in enumerate(_ROWS) for at, key in enumerate(keys)
}
NEIGHBOURS = {
    key: [k for k, (r, x) in _PLACES.items() if k != key and max(abs(r - row), abs(x - at)) <= 1]
    for key, (row, at) in _PLACES.items()
}

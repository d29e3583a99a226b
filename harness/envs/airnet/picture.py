"""Draws a frame of airnet with NumPy alone."""

import numpy as np

SIZE = 480
_BACKGROUND, _LINK = (16, 22, 34), (84, 110, 140)
_STATION, _ONLINE, _OFFLINE = (250, 200, 70), (90, 220, 140), (240, 100, 100)


def draw(
    positions: np.ndarray,
    present: np.ndarray,
    is_station: np.ndarray,
    online: np.ndarray,
    links: np.ndarray,
) -> np.ndarray:
    """`positions` run from 0 to 1 on both axes."""
    frame = np.full((SIZE, SIZE, 3), _BACKGROUND, np.uint8)
    points = positions * (SIZE - 1)

    def paint(pixels: np.ndarray, colour: tuple[int, int, int]) -> None:
        x, y = np.clip(np.rint(pixels.reshape(-1, 2)), 0, SIZE - 1).astype(np.int64).T
        frame[SIZE - 1 - y, x] = colour

    starts, ends = np.nonzero(np.triu(links))
    paint(np.linspace(points[starts], points[ends], SIZE), _LINK)
    square = np.mgrid[-5:6, -5:6].reshape(2, -1).T
    disc = square[np.hypot(*square.T) <= 3.5]
    flying = present & ~is_station
    paint(points[flying & online, None] + disc, _ONLINE)
    paint(points[flying & ~online, None] + disc, _OFFLINE)
    paint(points[is_station, None] + square, _STATION)
    return frame

from tests.operations.table import COMPLEX, FLOATS, Op


def row(name, dtypes, shape="a,b", **options):
    return Op(f"{name} {options}", lambda xp, x: getattr(xp.fft, name)(x, **options), shape, dtypes)


ROWS = [
    row("fft", (*COMPLEX, "int32")),
    row("ifft", FLOATS, n=6, axis=0, norm="ortho"),
    row("rfft", FLOATS, n=4),
    row("rfft", FLOATS, n=5, norm="forward"),
    row("irfft", COMPLEX),
    row("irfft", COMPLEX, n=5, axis=0),
    row("hfft", COMPLEX),
    row("ihfft", FLOATS),
    row("fft2", COMPLEX, s=(3, 6)),
    row("ifftn", COMPLEX, "2,3,4", axes=(2, 0)),
    row("rfftn", FLOATS, "4,2,3", axes=(2, 0)),
    row("irfft2", COMPLEX, "3,3"),
    row("fftshift", FLOATS, "4,5"),
    row("ifftshift", FLOATS, "4,5", axes=1),
    Op("frequencies", lambda xp, d: (xp.fft.fftfreq(5, d), xp.fft.fftfreq(4), xp.fft.rfftfreq(6, d)), "()", order=0),
]

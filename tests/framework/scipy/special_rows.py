from .table import Row

ROWS = [
    Row("logsumexp", lambda sp, a, b: sp.special.logsumexp(a, 1, b, True), (2, 3), (3,), compiled=True),
    Row("softmax", lambda sp, x: (sp.special.softmax(x), sp.special.log_softmax(x, axis=0)), (2, 3)),
]

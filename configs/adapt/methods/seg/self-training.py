# An EMA teacher labels the target, and the student sees it mixed with the source.
model = dict(labeller=dict(preset="teacher"), terms=dict(mixed=dict(preset="mixing")))

# An EMA teacher labels the target, and the student sees it with some patches hidden.
model = dict(
    labeller=dict(type="mmplda.DetTeacher", preset="teacher"),
    terms=dict(masked=dict(type="mmplda.DetMaskedConsistency", preset="masking")),
)

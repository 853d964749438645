class Batches:
    def __init__(self, database, files, *, max_age):
        pass

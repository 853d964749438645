class Files:
    def __init__(self, database, *, max_age, max_size):
        pass

    def read(self, file_id, owner, most):
        return None

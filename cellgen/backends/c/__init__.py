def render(*a):
    return {"c_kernels.py": ""}

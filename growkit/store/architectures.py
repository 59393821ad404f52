def suggest_architecture(m):
    return None

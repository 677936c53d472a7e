"""`workflow: masked_matmul`"""

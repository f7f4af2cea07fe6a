"""Operations on columns, each written once for NumPy and TensorFlow."""

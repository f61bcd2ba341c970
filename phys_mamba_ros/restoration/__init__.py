"""`Restorer`, `Stream`, the restoration pipeline and its stages."""

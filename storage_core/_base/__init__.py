"""Device names, dtypes, shapes and sizes. Nothing here touches memory or a driver."""

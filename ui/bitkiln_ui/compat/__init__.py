"""Every use of a private name of a library that only the app needs."""

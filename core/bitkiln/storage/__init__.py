"""Where bytes come from and go to: folders, the Hub, tensor files and work folders."""

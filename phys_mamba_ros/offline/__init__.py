"""Offline restoration of photos, directories, videos and bags. The entry point is `job.RestoreJob`."""

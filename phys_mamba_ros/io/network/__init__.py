"""Live sources: RTP, MPEG-TS, RTSP, MJPEG over HTTP and V4L2."""

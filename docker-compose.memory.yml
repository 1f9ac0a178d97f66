# Keeps the memory of recent images in Valkey, so that it outlives a restart of the service.
services:
  steadygaze:
    environment:
      STEADYGAZE_MEMORY_URL: redis://:${MEMORY_PASSWORD:?set it in .env}@valkey
    depends_on: [valkey]

  valkey:
    image: valkey/valkey:8.1
    command: [valkey-server, --save, "", --requirepass, "${MEMORY_PASSWORD:?set it in .env}"]
    user: valkey
    restart: unless-stopped
    security_opt: ["no-new-privileges:true"]
    cap_drop: [ALL]
    read_only: true
    mem_limit: 512m

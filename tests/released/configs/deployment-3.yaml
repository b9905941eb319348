# The replicas
redis: ${REDIS_URL}
upstreams:
  notes:
    url: http://host:8000/notes/${caller.name}
    headers: {Authorization: "Bearer ${HOST_KEY}"}

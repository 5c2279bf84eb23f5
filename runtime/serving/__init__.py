"""`serve`: the HTTP protocol of OpenAI over an engine or an encoder, in one process or on replicas."""

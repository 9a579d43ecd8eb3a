# REGISTRY=registry.example.com/messaging docker buildx bake --push

variable "REGISTRY" {
  default = "localhost"
}

# The chart's appVersion, which is the tag that it asks for.
variable "TAG" {
  default = "0.1.0"
}

target "default" {
  name   = image
  matrix = { image = ["operator", "sidecar"] }
  target = image
  tags   = ["${REGISTRY}/queueside-${image}:${TAG}"]
}

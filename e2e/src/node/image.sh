#!/usr/bin/env bash
# Builds image archives with buildah, using no registry.
#
#   image.sh product DIR NAME BINARIES   a final stage of the project's Dockerfile (sidecar or operator)
#   image.sh pause DIR                   the sandbox that every pod needs
#   image.sh shell DIR                   busybox, curl and socat, used as the application in pod tests
#
# The archive is DIR/<name>.tar. BINARIES is the directory that contains the static binaries.
set -euo pipefail

repository=$(realpath "$(dirname "$0")/../../..")
subcommand=${1:?product, pause or shell}
output_directory=$(realpath "${2:?the output directory}")
work_directory=$(mktemp -d "$output_directory/image.XXXXXX")
trap 'rm -rf "$work_directory"' EXIT
root=$work_directory/root

build_image() {
  local name=$1 tag=$2
  shift 2
  local buildah=(buildah --root "$work_directory/storage" --runroot "$work_directory/run" --storage-driver vfs)
  "${buildah[@]}" build --quiet --pull-never --isolation chroot --tag "$tag" "$@" >/dev/null
  "${buildah[@]}" push --quiet "$tag" "docker-archive:$output_directory/$name.tar:$tag"
}

# Copies programs with the shared libraries that they load.
add_programs() {
  mkdir -p "$root/bin"
  for program in "$@"; do
    cp "$program" "$root/bin/"
    for library in $(ldd "$program" 2>/dev/null | grep -o '/[^ ]*'); do
      cp --parents --dereference "$library" "$root"
    done
  done
}

build_busybox() {
  add_programs /bin/busybox
  for applet in $(/bin/busybox --list | grep -vx busybox); do ln -s busybox "$root/bin/$applet"; done
  install -d -m 1777 "$root/tmp"
  printf 'FROM scratch\nCOPY root/ /\nUSER 1000\nCMD ["/bin/sh", "-c", "trap exit TERM; sleep infinity & wait"]\n' \
    >"$work_directory/Dockerfile"
  build_image "$1" "localhost/$1:1" "$work_directory"
}

case $subcommand in
  product)
    if ldd "${4:?the directory of the binaries}/queueside-$3" 2>&1 | grep '=>'; then
      echo "queueside-$3 is not linked statically; build it with .cargo/static-rustc.sh" >&2
      exit 1
    fi
    # This directory replaces the build stage, which needs a registry.
    install -D "$4/queueside-$3" "$root/out/queueside-$3"
    install -D -m 644 /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/ca-certificates.crt"
    build_image "$3" "localhost/queueside-$3:dev" --target "$3" --build-context "build=$root" \
      --file "$repository/Dockerfile" "$root"
    ;;
  pause) build_busybox pause ;;
  shell)
    add_programs /usr/bin/curl /usr/bin/socat
    build_busybox shell
    ;;
  *)
    echo "unknown subcommand: $subcommand" >&2
    exit 2
    ;;
esac

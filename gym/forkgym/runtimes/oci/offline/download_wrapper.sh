#!/bin/sh
# Stands in for curl or wget. It answers the request for uv's installer, and passes on all others.
name=${0##*/} installer= output= previous=
for argument; do
    case $argument in https://*/uv/*install.sh | https://*/uv/*installer.sh) installer=${argument##*/} ;; esac
    case $name$previous in curl-o | curl-[!-]*o | curl--output | wget-O | wget-[!-]*O) output=$argument ;; esac
    case $name$argument in wget-*O-) output=- ;; esac
    previous=$argument
done
if [ -z "$installer" ]; then
    IFS=:
    for folder in $PATH; do
        case $folder in /opt/forkgym/*) ;; *) [ -x "$folder/$name" ] && exec "$folder/$name" "$@" ;; esac
    done
    echo "$name: command not found" >&2
    exit 127
fi
[ "$name$output" = wget ] && output=$installer
[ "${output:--}" = - ] || exec >"$output"
cat <<'INSTALLER'
folder=${UV_INSTALL_DIR:-$HOME/.local/bin}
mkdir -p "$folder"
rm -rf "$folder/env" "$folder/uv" "$folder/uvx"
ln -s @MIRROR@/uv/uv @MIRROR@/uv/uvx "$folder"
echo "export PATH=\"@MIRROR@/bin:$folder:\$PATH\"" >"$folder/env"
INSTALLER

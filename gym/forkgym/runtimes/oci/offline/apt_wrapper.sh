#!/bin/sh
# Runs the image's apt or apt-get, with the offline mirror as its only source.
real=/usr/bin/${0##*/}
export APT_CONFIG=@MIRROR@/apt.conf
case " $* " in *" install "* | *" reinstall "*) /usr/bin/apt-get update -qq ;; esac
exec "$real" "$@"

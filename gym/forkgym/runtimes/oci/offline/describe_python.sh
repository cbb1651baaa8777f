# Usage: TOOL PYTHON. Prints the path of the Python that the tool would use, and which wheels fit it.
if [ "$1" = pip ]; then
    python=$(command -v "$2" || command -v python3 || command -v python)
else
    python=$(uv python find ${2:+"$2"} 2>/dev/null)
fi
[ "$python" ] || exit 0
echo "$python"
"$python" -I -c 'import platform, sys, sysconfig; print(sys.version_info[:2], sysconfig.get_config_var("SOABI"), platform.libc_ver())'

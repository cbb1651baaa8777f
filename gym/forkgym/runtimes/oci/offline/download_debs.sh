# Downloads what each argument's packages need into /.forkgym-out/apt, as a flat apt repository.
set -euf
missing=
for package in $*; do
    state=$(dpkg-query --show --showformat '${db:Status-Status} ${Package}=${Version}' "${package%%=*}" 2>/dev/null || true)
    case $state in "installed $package" | "installed $package="*) ;; *) missing=yes ;; esac
done
[ "$missing" ] || exit 0

mkdir -p /.forkgym-out/apt/partial
cd /.forkgym-out/apt
apt-get update -qq
for packages; do
    apt-get install -qq --yes --allow-downgrades --download-only -o "Dir::Cache::archives=$PWD" $packages
done
rm -rf partial lock
set +f
for file in *.deb; do
    [ -e "$file" ] || continue
    plain=$(echo "$file" | tr % _)  # apt would read %3a in a file's URL as a colon.
    [ "$plain" = "$file" ] || mv "$file" "$plain"
    dpkg-deb --field "$plain"
    printf 'Filename: ./%s\nSize: %s\nSHA256: %s\n\n' "$plain" "$(wc -c <"$plain")" "$(sha256sum <"$plain" | cut -c-64)"
done >Packages

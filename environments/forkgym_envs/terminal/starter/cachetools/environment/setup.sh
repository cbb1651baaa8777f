# Makes a repository of the library cachetools (MIT licence), as Debian 12 ships it. Each task's tag
# is a first commit with one bug of ours. The next commit fixes it, as in a real project's history.
export GIT_AUTHOR_DATE=2024-03-01T12:00:00Z GIT_COMMITTER_DATE=2024-03-01T12:00:00Z
cd /setup
apt-get update
apt-get download python3-cachetools=5.2.0-1
dpkg --extract python3-cachetools_*.deb package

git init -q /testbed && cd /testbed
cp -r /setup/package/usr/lib/python3/dist-packages/cachetools .
cp /setup/package/usr/share/doc/python3-cachetools/copyright LICENSE
mkdir tests && cp /setup/test_caches.py tests
printf '__pycache__/\n.pytest_cache/\n' > .gitignore
git add -A
correct=$(git write-tree)

add_task() {
    git checkout -q --orphan "work-on-$1"
    sed -i "$3" "cachetools/$2"
    git add -A && git commit -qm "Import cachetools 5.2.0" && git tag "$1"
    git read-tree --reset -u "$correct" && git commit -qm "Fix $1"
}
add_task cachetools-lru-order __init__.py '213s/self.*/pass/'
add_task cachetools-size-accounting __init__.py '81s/ - .*//'
add_task cachetools-keyword-keys keys.py '41s/sorted(\(kwargs.items()\))/\1/; 56s/sorted(\(kwargs.items()\))/()/'

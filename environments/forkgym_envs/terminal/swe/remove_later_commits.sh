# Gives the repository in $1 a new .git that holds only the commit $2, its ancestors and their tags.
# Deleting branches would not do, since the fix would stay in packs, reflogs and stashes.
set -eu
export GIT_CONFIG_GLOBAL=/tmp/.forkgym-git/.gitconfig HOME=/tmp/.forkgym-git
mkdir -p "$HOME"
printf '[safe]\n\tdirectory = *\n' > "$GIT_CONFIG_GLOBAL"

# A clone copies only the objects that its one branch reaches.
rebuild() (
    cd "$1"
    git ls-files --stage | sed -n 's/^160000 [^\t]*\t//p' | while read -r submodule; do
        if [ -e "$submodule/.git" ]; then rebuild "$submodule"; fi
    done
    old=$(cd "$(git rev-parse --git-dir)" && pwd)
    new=$(mktemp -d)
    git update-ref refs/heads/forkgym-base HEAD
    git clone --quiet --no-checkout --single-branch --branch forkgym-base "file://$old" "$new"
    if [ -f "$old/info/exclude" ]; then
        mkdir -p "$new/.git/info" && cp "$old/info/exclude" "$new/.git/info/"
    fi
    rm -rf "$old" .git
    mv "$new/.git" .git
    rmdir "$new"
    git remote remove origin
    git branch -M main
    git reset --quiet
    rm -rf .git/logs .git/ORIG_HEAD .git/refs/remotes
    chown -R "$(stat -c %u:%g .)" .git
)

cd "$1" 2> /dev/null || { echo "The image has no folder $1. Name the repository in repo_path."; exit 1; }
base=$(git rev-parse --quiet --verify "$2^{commit}") ||
    { echo "The repository in $1 has no commit $2, which is the row's base_commit."; exit 1; }
# SWE-bench's images commit what their installation changed on top of the base, under this subject.
if [ "$(git rev-parse HEAD)" != "$base" ] && [ "$(git log -1 --format='%P %s')" != "$base SWE-bench" ]; then
    git checkout --quiet --force --detach "$base"
    git submodule --quiet update --no-fetch --recursive
    find . -name __pycache__ -prune -exec rm -rf {} +
fi
rebuild .
rm -rf "$HOME"

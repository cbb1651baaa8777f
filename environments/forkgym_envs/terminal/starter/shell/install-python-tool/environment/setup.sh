mkdir slugs
cat > slugs/__init__.py <<'END'
import re


def slugify(text):
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))
END

mkdir logs
python3 - <<'END'
import gzip

for number, name in enumerate(["access.log", "access.log.1", "access.log.2.gz"]):
    lines = []
    for n in range(number * 700, number * 700 + 700):
        client, status = f"10.0.0.{n * n % 23 + n % 3}", (200, 503, 200, 404, 500, 301, 200)[n % 7]
        request = f"GET /items/{500 + n % 9} HTTP/1.1"
        lines.append(f'{client} - - [0{3 - number}/Mar/2024] "{request}" {status} {480 + n % 60}\n')
    with (gzip.open if name.endswith(".gz") else open)(f"logs/{name}", "wt") as file:
        file.writelines(lines)
END

export GIT_AUTHOR_DATE=2024-03-01T12:00:00Z GIT_COMMITTER_DATE=2024-03-01T12:00:00Z
git init -q site && cd site
git config gc.reflogExpireUnreachable never
commit() { git add -A && git commit -qm "$1"; }
printf 'Home\n' > menu.txt && commit "Start the site"
git checkout -qb pricing
printf 'Basic: 9\n' > pricing.txt && printf 'Pricing\n' >> menu.txt && commit "Draft the prices"
printf 'Basic: 12\nTeam: 49\n' > pricing.txt && commit "Settle the prices"
git checkout -q main
printf 'Write to us.\n' > contact.txt && printf 'Contact\n' >> menu.txt && commit "Add a contact page"
git branch -qD pricing

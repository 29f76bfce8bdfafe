"""Points the bundled OpenSSL at the host's CA store, which knows the site's own authorities."""

import os

for _store in ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"):
    if os.path.exists(_store):
        os.environ.setdefault("SSL_CERT_FILE", _store)
        break

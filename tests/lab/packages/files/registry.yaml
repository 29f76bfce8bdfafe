version: 0.1
log: {level: error, accesslog: {disabled: true}}
storage:
  filesystem: {rootdirectory: /srv/registry}
  maintenance: {uploadpurging: {enabled: false}}
http: {addr: "127.0.0.1:5001", secret: lab}

# Every week, on Dataproc: whatever is new in a folder.
sources: gs://my-archive/ocean
dataset: gs://my-lake/ocean
engine: spark

dataproc:
  project: my-project
  region: europe-west1
  cluster: indexing
  conf_url: gs://my-lake/conf
schedule:
  cron: "@weekly"

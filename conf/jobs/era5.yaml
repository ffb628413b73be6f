# Every night, on a Spark cluster: the new files of a day and of the week before it.
sources: s3://my-archive/era5/{date:%Y/%m/%d}/*.nc
dataset: s3://my-lake/era5
variables: [t2m, tp]
block: {time: 4, latitude: 128, longitude: 128}
# Preliminary files are overwritten by final ones.
replace: true
engine: spark

spark:
  profile: s3
schedule:
  cron: 0 3 * * *
  late: 7d
upkeep:
  vacuum: 90d

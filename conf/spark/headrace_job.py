"""For spark-submit: the `headrace` command, inside the application that it starts.

spark-submit --properties-file conf/spark/local.conf conf/spark/headrace_job.py job ingest JOB.yaml
"""

from headrace_indexing._cli import main

if __name__ == "__main__":
    main()

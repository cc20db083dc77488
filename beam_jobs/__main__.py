from beam_jobs.cli import console

console()

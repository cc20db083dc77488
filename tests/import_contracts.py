"""The import contract that keeps the jobs apart. It takes their names from the registry."""

from importlinter import Contract, ContractCheck, fields, output

from beam_jobs.registry import JOBS


def job_of(module):
    """Returns `har` for `beam_jobs.har` or `transforms.har.sensors`, and None for shared code."""
    parts = module.split(".")
    return parts[1] if len(parts) > 1 and parts[1] in JOBS else None


class SeparateJobs(Contract):
    exempt = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        breaches = [
            f"{importer} imports {module}"
            for module in sorted(filter(job_of, graph.modules))
            for importer in sorted(graph.find_modules_that_directly_import(module))
            if job_of(importer) != job_of(module) and importer not in self.exempt
        ]
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach)

"""A job's stages up to the rows that its passes read, driven by hand, which needs no pipeline."""

from collections import defaultdict
from functools import reduce
from itertools import takewhile
from operator import add

import pyarrow as pa

from shardmill.dataset.commit.destination import Destination, new_run
from shardmill.etl.counts import RowCounts
from shardmill.etl.exchange.local import LocalExchange
from shardmill.etl.job import Job
from shardmill.etl.passes import passes
from shardmill.etl.plan import make_plan
from shardmill.etl.progress import unwatched
from shardmill.etl.read import cutting
from shardmill.etl.read.batches import read_task
from shardmill.etl.spec_files import open_spec
from shardmill.etl.tasks import TaskSizes
from shardmill.io.storage.scratch import Scratch


def each(job, work, tasks):
    return [result for task in tasks for result in work(job, task, unwatched)]


def exchanged(job, sent, plan_ranges):
    total, groups = reduce(add, (part for _, part in sent)), defaultdict(list)
    for item in job.exchange.dispatch(total.spills, plan_ranges(job, total.facts)):
        for key, value in job.exchange.route(item):
            groups[key].append(value)
    return [delivery for group in groups.items() for delivery in job.exchange.collect(*group)]


def run_pass(job, rows_pass):
    """Gives what was sent into the pass's first round."""
    results = each(job, rows_pass.work, rows_pass.tasks(job))
    if rows_pass.conclude:
        by_key = defaultdict(list)
        for key, value in results:
            by_key[key].append(value)
        results = [rows_pass.conclude(key, reduce(add, parts)) for key, parts in by_key.items()]
    sent = results
    for turn in rows_pass.rounds:
        results = each(job, turn.receive, exchanged(job, results, turn.ranges))
    if closing := rows_pass.closing:
        results = each(job, closing.work, closing.tasks(job, results))
    rows_pass.finish(job, results)
    return sent


def prepared(folder, form=LocalExchange, **keys):
    """The job, once its tables are joined and its keys are ranked."""
    with open_spec({"output": {"path": folder / "out"}, **keys}) as spec:
        plan, inputs = make_plan(spec)
    destination = Destination(spec.output.path, new_run())
    exchange, size = form(Scratch(destination.scratch)), sum(given.size for given in inputs)
    job = Job(plan, destination, "", exchange, TaskSizes(2000, 2000), size).stage(inputs).load()
    cutting.save_tasks(job, each(job, cutting.cut, cutting.cut_tasks(job)))
    for rows_pass in takewhile(lambda found: not found.name.startswith("fit"), passes(plan)):
        run_pass(job, rows_pass)
    return job


def features_of(job, tables=None):
    """The rows in input order, with the column `split`. Statistics need their `tables`."""
    program, found = job.plan.program, []
    for task in cutting.read_tasks(job):
        for rows in read_task(job, task, job.plan.apply_columns, RowCounts(), unwatched):
            batch = program.apply(rows, tables or {})[0].to_arrow()
            found += pa.table(batch).rename_columns({"shardmill:split": "split"}).to_pylist()
    return found


def table_of(job):
    """The columns in use, as the steps and joins leave them, with each row's id and split."""
    names = job.plan.program.apply_columns
    batches = [job.plan.program.no_rows().select(names)]
    for task in cutting.read_tasks(job):
        batches += read_task(job, task, names, RowCounts(), unwatched)
    return pa.Table.from_batches([rows.to_arrow() for rows in batches])

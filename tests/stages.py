"""A job's stages up to the rows that its passes read, driven by hand, which needs no pipeline."""

from collections import defaultdict
from functools import reduce
from operator import add

import pyarrow as pa

from shardmill.etl.counts import RowCounts
from shardmill.etl.job import Job
from shardmill.etl.plan import make_plan
from shardmill.etl.progress import unwatched
from shardmill.etl.spec_file import open_spec
from shardmill.etl.steps import cutting, joining, ranking, returning
from shardmill.etl.steps.reading import read_task
from shardmill.etl.tasks import TaskSizes
from shardmill.io.dataset.commit.destination import Destination, new_run
from shardmill.io.exchange.local import LocalExchange
from shardmill.io.storage.scratch import Scratch


def each(job, step, tasks):
    return [result for task in tasks for result in step(job, task, unwatched)]


def exchanged(job, sent, plan_ranges):
    total, groups = reduce(add, (one for _, one in sent)), defaultdict(list)
    for item in job.exchange.dispatch(total.spills, plan_ranges(job, total.facts)):
        for key, value in job.exchange.route(item):
            groups[key].append(value)
    return [one for group in groups.items() for one in job.exchange.collect(*group)]


def prepared(folder, form=LocalExchange, **keys):
    """The job, once its tables are joined and its keys are ranked."""
    with open_spec({"output": {"path": folder / "out"}, **keys}) as spec:
        plan, inputs = make_plan(spec)
    destination = Destination(spec.output.path, new_run())
    exchange, size = form(Scratch(destination.scratch)), sum(one.size for one in inputs)
    job = Job(plan, destination, "", exchange, TaskSizes(2000, 2000), size).stage(inputs).load()
    cutting.save_tasks(job, each(job, cutting.cut, cutting.cut_tasks(job)))
    sent = each(job, joining.load_or_send, joining.join_tasks(job))
    if plan.lanes:
        sent = each(job, joining.match_range, exchanged(job, sent, joining.key_ranges))
        each(job, returning.save_findings, exchanged(job, sent, joining.result_ranges))
    elif plan.joins:
        joining.finish_loading(job, sent)
    if plan.ranks_keys:
        sent = each(job, ranking.send_keys, cutting.read_tasks(job))
        counted = each(job, ranking.count_keys, exchanged(job, sent, ranking.key_ranges))
        ranking.save_cut_points(job, counted)
    return job


def features_of(job):
    """The rows in input order, for features without statistics, with the column `split`."""
    program, found = job.plan.program, []
    for task in cutting.read_tasks(job):
        for rows in read_task(job, task, job.plan.apply_columns, RowCounts(), unwatched):
            batch = program.apply(rows, {})[0].to_arrow()
            found += pa.table(batch).rename_columns({"shardmill:split": "split"}).to_pylist()
    return found

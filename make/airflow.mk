# Airflow gets an environment of its own, as in production: it holds the operator, not the job.
.PHONY: airflow-env
airflow-env: .venv-airflow/installed

.venv-airflow/installed: make/airflow.mk | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-airflow
	$(INSTALL) --python .venv-airflow/bin/python 'apache-airflow==3.3.2'
	$(INSTALL) --python .venv-airflow/bin/python --no-deps --editable .
	touch $@

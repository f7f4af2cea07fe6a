# Each Airflow gets an environment of its own, as in production: it holds the operator, not the job.
AIRFLOW_VERSIONS := 2.11.2 3.1.8 3.3.2

.PHONY: airflow-env
airflow-env: $(AIRFLOW_VERSIONS:%=.venv-airflow-%/installed)

.venv-airflow-%/installed: make/airflow.mk | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D)/bin/python 'apache-airflow==$*'
	$(INSTALL) --python $(@D)/bin/python --no-deps --editable .
	touch $@

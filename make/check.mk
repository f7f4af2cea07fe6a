# `make check` runs every test in QUICK, except the files in HEAVY. If one of them comes to need
# Beam or TensorFlow, the import fails: then move the test, or name its file in HEAVY.
QUICK := core joins sources transforms cli/test_spec_file.py test_layers.py
HEAVY := \
	joins/test_join_jobs.py joins/test_preprocessing_fn.py joins/test_recommender.py \
	joins/test_reused_fit.py \
	sources/test_any_format.py sources/test_damage.py sources/test_folders.py \
	sources/test_gcs_objects.py sources/test_jobs.py sources/test_listing.py \
	sources/test_remote.py sources/test_tfrecord.py sources/test_windows.py \
	transforms/test_split.py transforms/test_text.py

.PHONY: check
check: lint
	$(PYTEST) --without=apache_beam --without=tensorflow \
		$(QUICK:%=tests/%) $(HEAVY:%=--ignore=tests/%)

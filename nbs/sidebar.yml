# The reading order: the method first, and internals last. Each directory's notebooks are numbered in this order.
website:
  sidebar:
    collapse-level: 1
    contents:
      - section: Start here
        contents:
          - index.ipynb
          - 01_method.ipynb
          - 02_builtin.ipynb
          - 03_measurements.ipynb
      - section: Tutorials
        contents:
          - tutorials/01_phantoms.ipynb
          - tutorials/02_nih.ipynb
          - tutorials/03_own_files.ipynb
          - tutorials/04_transfer.ipynb
          - tutorials/05_results.ipynb
          - tutorials/06_audit.ipynb
          - tutorials/07_research.ipynb
          - tutorials/08_devices.ipynb
      - section: Results
        contents:
          - 04_ablation.ipynb
          - 05_explanations.ipynb
          - 06_speed.ipynb
          - 07_gpu.ipynb
      - section: The paper's experiments
        contents:
          - paper/01_overview.ipynb
          - paper/02_table1.ipynb
          - paper/03_table2.ipynb
          - paper/04_table3.ipynb
          - paper/05_figures.ipynb
          - paper/06_prior.ipynb
          - paper/07_tuning.ipynb
          - paper/08_default.ipynb
      - section: Reference
        contents:
          - reference.qmd
          - 08_cli.ipynb
          - commands/01_models.ipynb
          - commands/02_training.ipynb
          - commands/03_evaluation.ipynb
          - 09_encoders.ipynb
      - section: Data
        contents:
          - data/01_cohort.ipynb
          - data/02_nih.ipynb
          - data/03_kaggle.ipynb
          - data/04_tables.ipynb
          - data/05_formats.ipynb
          - data/06_label_table.ipynb
          - data/07_columns.ipynb
          - data/08_findings.ipynb
          - data/09_labels.ipynb
          - data/10_directories.ipynb
          - data/11_boxes.ipynb
          - data/12_images.ipynb
          - data/13_dicom.ipynb
          - data/14_orientation.ipynb
          - data/15_pseudonyms.ipynb
          - data/16_splits.ipynb
          - data/17_duplicates.ipynb
          - data/18_phantoms.ipynb
          - data/19_augment.ipynb
          - data/20_loaders.ipynb
      - section: The model
        contents:
          - model/01_heads.ipynb
          - model/02_encoder.ipynb
          - model/03_network.ipynb
          - model/04_architecture.ipynb
          - model/05_weights.ipynb
          - model/06_baselines.ipynb
          - model/07_prior.ipynb
      - section: Training
        contents:
          - training/01_losses.ipynb
          - training/02_push.ipynb
          - training/03_last_layer.ipynb
          - training/04_schedule.ipynb
          - training/05_recipes.ipynb
          - training/06_config.ipynb
          - training/07_invariance.ipynb
          - 10_learner.ipynb
          - training/08_initialization.ipynb
          - training/09_callbacks.ipynb
      - section: Using a model
        contents:
          - 11_inference.ipynb
          - 12_records.ipynb
          - explain/01_explanation.ipynb
          - explain/02_html_report.ipynb
          - model/08_ood.ipynb
          - model/09_ood_examples.ipynb
          - 13_export.ipynb
      - section: Evaluation
        contents:
          - 14_validation.ipynb
          - evaluation/01_metrics.ipynb
          - evaluation/02_subgroups.ipynb
          - evaluation/03_bootstrap.ipynb
          - evaluation/04_calibration.ipynb
          - evaluation/05_localization.ipynb
          - evaluation/06_faithfulness.ipynb
          - evaluation/07_quality.ipynb
          - explain/03_explainer.ipynb
          - evaluation/08_leakage.ipynb
          - evaluation/09_comparing.ipynb
          - evaluation/10_paired.ipynb
          - evaluation/11_prediction_files.ipynb
          - evaluation/12_report.ipynb
          - evaluation/13_tables.ipynb
          - evaluation/14_methods.ipynb
      - section: Audit and review
        contents:
          - 15_audit.ipynb
          - 16_probes.ipynb
          - 17_shortcuts.ipynb
          - 18_review.ipynb
          - 19_verdicts.ipynb
          - 20_editing.ipynb
          - 21_retraining.ipynb
      - section: Saving and publishing
        contents:
          - 22_publish.ipynb
          - 23_redaction.ipynb
          - 24_model_card.ipynb
          - 25_prototype_images.ipynb
          - model/10_hub.ipynb
          - model/11_storage.ipynb
          - model/12_migrations.ipynb
          - model/13_legacy_config.ipynb
      - section: Experiments
        contents:
          - experiments/01_runs.ipynb
          - experiments/02_sweep.ipynb
          - experiments/03_study.ipynb
          - experiments/04_results.ipynb
          - experiments/05_comparison.ipynb
          - experiments/06_figures.ipynb
          - experiments/07_reproduce.ipynb
          - experiments/08_claims.ipynb
          - experiments/09_reference_model.ipynb
          - experiments/10_benchmark.ipynb
          - experiments/11_demo.ipynb
      - section: Internals
        contents:
          - section: Files and pixels
            contents:
              - data/21_bit_depth.ipynb
              - data/22_files.ipynb
              - data/23_geometry.ipynb
              - data/24_table_io.ipynb
              - data/25_locate.ipynb
              - data/26_cache.ipynb
              - 26_outputs.ipynb
              - 27_cache.ipynb
          - section: Devices and speed
            contents:
              - 28_devices.ipynb
              - 29_processes.ipynb
              - 30_resources.ipynb
              - model/14_onnx_backend.ipynb
              - 31_features.ipynb
              - training/10_resized_features.ipynb
              - training/11_hardware.ipynb
              - training/12_history.ipynb
              - training/13_checkpoint.ipynb
              - training/14_compatibility.ipynb
          - section: Figures and pages
            contents:
              - 32_pictures.ipynb
              - explain/04_plots.ipynb
              - explain/05_layout.ipynb
              - explain/06_pages.ipynb
          - section: Shared code
            contents:
              - evaluation/15_predictions.ipynb
              - evaluation/16_scoring.ipynb
              - commands/04_options.ipynb
              - 33_utils.ipynb

"""The stages, their keys and their cache, and what runs one stage.

Read the modules in this order. Each imports only from those before it, which .importlinter checks.

What is cached:
    store       the cache: a folder and a manifest for each key
    code        the hash of our code and of plugins
    stage       what a stage declares
    keys        from a stage's declaration to its key
What the stages are:
    kept_splits, graders, champion
                the state of the workspace that single stages add to their keys
    graph       each stage's declaration
    sizing, preflight
                what is estimated and checked before a run
    pipeline    a workspace's stages, and which of them are finished
Running one stage:
    request     what the flow and the stage's process tell each other
    progress    the progress bar and the heartbeat
    runs        its run in MLflow, and the pipeline's
    context     what its `run` function is given
    runner      computes it and stores the output
Around a run:
    omissions   the rows that the settings keep from training or scoring
    speed, duration
                this device's speed, and how long the stages will take
    row_limits  the length limits that the rows need
    overrides   loading the settings of a run
    summary     the plan before it, and the summary after it
    scaffold    a new workspace, and dvc.yaml
    leases, garbage
                what is in use, and the removal of the rest
For the stages in stages/:
    models, baselines, reporting
                the models that are scored, and the report
"""

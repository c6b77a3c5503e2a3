"""The constants that decide a verdict and that users cannot set, each with its unit and its reason.

Those that users can set are in stallwatch/config/thresholds.py. Their names are in lower case here, such as
`stuck_seconds`. docs/method.md and docs/hardware.md show how the two work together. Where an entry
names no source, its reason explains why it exists, and no measurement of its exact value is on record.

Limits of display, memory and load are beside the code that they limit. So are the tests for "half" and "most", and the
grades of single device signals, which are in stallwatch/devices/. After a change here, run the scorecard.
"""

from typing import Final

# ---- Hangs ----

MIN_WAIT_SECONDS: Final = 1.0
"""A shorter wait is part of training, and the reports of different nodes are too far apart in time to analyse it."""
MAX_RANKS_WITH_SHORT_WAITS: Final = 32768
"""The wait-for graph of a larger job takes a second or more to build, so it is built only for a longer pause."""
HUGE_JOB_WAIT_SECONDS: Final = 4.5
"""That pause. By then every node has reported it, so the graph is built once and whole."""
CATCH_UP_SECONDS: Final = 0.5
"""How much newer than its peers' last move a rank's report must be to show that they have left it behind. Without this,
the scorecard had a false page at the end of an evaluation."""
NORMAL_PAUSE_QUANTILE: Final = 0.9
"""The quantile of each step's longest pause that is the job's normal pause. Rare evaluations do not raise it."""
NOTABLE_PAUSE_SECONDS: Final = 2.0
"""A longer pause that ends by itself is remembered, and raises the limits for a hang at that line of code."""
HELD_GIL_SECONDS: Final = 1.5
"""The hooks' side thread needs the GIL for its heartbeat. With none for this long, a native call may be holding it."""
SAT_STILL_SECONDS: Final = 0.5
"""How long a rank must have been seen at one line before it died for that line to be named. A passing one misleads."""
LONE_RANK_MAJORITY: Final = 4
"""Ranks. One rank that is alone in a collective against this many is the only culprit of the deadlock that it makes.
Without this, the scorecard had every rank blamed for one stray barrier."""
MAX_SHARE_WITHOUT_FILES: Final = 1 / 3
"""Of the waiting ranks. If more ranks than this left no record, files are missing, which is no sign of a fault."""
LOGGED_HANG_SECONDS: Final = 1200.0
"""A job that logged no step for this long before it was stopped had hung. It is twice torch's time-out on NCCL."""
LOGGED_HANG_MULTIPLE: Final = 10
"""Of the longest time between its last logged steps. The silence must be this long too, since some jobs log seldom."""
MAX_ZONE_SECONDS: Final = 14 * 3600.0
"""The largest offset of a time zone from UTC. A scheduler and a job's container may write their times in two zones."""

# ---- Wrong numbers ----

SUDDEN_SURGE_RATIO: Final = 1e6
"""A rank whose gradient alone grows this many times in one step is the cause of the NaNs that follow. When training
diverges, the ranks' gradients grow together."""
SURGE_GAP_STEPS: Final = 3
"""How many steps may lie between a huge gradient and the NaNs that it causes. Momentum delays its effect."""

# ---- A node that falls silent ----

STEPS_UNTIL_WAIT: Final = 1.5
"""Steps from the loss of a node to the first wait for it. Some peer needs its ranks within one step, and steps vary."""
LIFE_AFTER_REPORT_SHARE: Final = 0.5
"""Of `silent_seconds`: how long a node may have gone on working after its last report."""

# ---- Crashes ----

SIMULTANEOUS_EXIT_SECONDS: Final = 0.05
"""Exits this close to the first are not the launcher's clean-up, because a launcher needs longer to react."""
SAME_BUG_SECONDS: Final = 2.0
"""Ranks that fail in the same way within this time of the first have met the same bug, and are all culprits."""
CLEANUP_IDLE_SECONDS: Final = 1.0
"""A rank that was idle for longer when a signal ended it had stalled before, so the signal is not the cause."""
TEARDOWN_MULTIPLE: Final = 1.75
"""Of `stuck_seconds`: how long peers may wait for a rank that has raised before that is a hang. Python exits slowly."""
WATCHDOG_TIMEOUT_SHARE: Final = 0.9
"""Of an operation's timeout. A SIGABRT after this long a wait comes from NCCL's watchdog, so the rank is a victim."""

# ---- Which steps are compared ----

WINDOW_STEPS: Final = 256
"""The latest steps, in which slowness is searched for. The history's memory grows with this."""
BASELINE_STEPS: Final = 64
"""The first steps of a workload, which are the job's own past when it is compared with that."""
MAX_LOST_REPORTS_SHARE: Final = 0.1
"""Of the reports of one step. Among hundreds of nodes, few steps would be left if none could be lost."""
WORKLOAD_CHANGE_RATIO: Final = 0.1
"""A larger change in the size of inputs or collectives, as in a batch-size ramp, starts a new baseline."""
WORKLOAD_STEPS: Final = 16
"""The steps at each end of the history whose sizes are compared for that, since the sizes of single steps vary."""
MAX_RANKS_WITH_TIMED_PAIRS: Final = 1024
"""Sends and receives are timed only up to this many ranks. A larger pipeline has too many pairs for one core."""
LEAVE_ONE_OUT_MAX_RANKS: Final = 16
"""In a peer group up to this size, each rank is left out of the median that it is compared with. In a larger one, a
single rank hardly moves the median."""
MAX_RANKS_WITH_FULL_HISTORY: Final = 65536
"""A larger job keeps fewer steps. All of them would take 1.2 GB at 131,072 ranks."""
SHORT_WINDOW_STEPS: Final = 96
"""`WINDOW_STEPS` in such a job. It must be more than `OUTLIER_STEPS`, and than four times `WORKLOAD_STEPS`."""
SHORT_BASELINE_STEPS: Final = 32
"""`BASELINE_STEPS` in such a job."""
MAX_RANKS_ALL_SEARCHED: Final = 1024
"""A larger job is searched for slowness only in a sample of its ranks, and in its outliers."""
SAMPLED_RANKS: Final = 512
"""The size of that sample. Each peer group has its share of it."""
LEAST_SAMPLED_PEERS: Final = 32
"""Of one peer group, however small its share. The error of their median is about a fifth of the ranks' spread."""
LEAST_SAMPLED_NODES: Final = 8
"""Of one peer group, since the GPUs of a node are alike. The sample is on few nodes so that those can report sooner."""
OUTLIER_STEPS: Final = 64
"""The latest steps, in which outliers are looked for. No test calls a rank slow that has not been so within them."""
MAX_SLIGHT_OUTLIERS: Final = 192
"""Of the ranks that are less than `straggler_ratio` behind, the slowest this many are searched."""
MAX_OUTLIERS: Final = 2048
"""In all. If more ranks than this are slow, a verdict names the slowest."""
TRIM_QUANTILE: Final = 0.9
"""Steps above this quantile are cut down to it, so that one evaluation or pause does not count as lasting slowness."""

# ---- The sequential test (docs/method.md, "The test") ----

HIT_CHANCE_IF_SLOW: Final = 0.9
"""The share of its steps in which a slow rank is assumed to exceed a margin. Under 1, so one good step ends no run."""
MIN_HIT_CHANCE: Final = 0.15
"""The least share of steps in which a healthy rank is assumed to exceed a margin, as real noise comes in bursts."""
NOISE_TAIL_DEGREES: Final = 4
"""Degrees of freedom of the Student t that models noise. Few give heavy tails, so outliers are expected."""
NOISE_PER_SCALE: Final = 1.2
"""What `cusum.noise` returns for that Student t at a scale of 1. It must change with the degrees of freedom."""
CONFIDENCE: Final = 0.99
"""The confidence level of the bound on a median, and of the tests for a rise and for a line of code."""
STANDARD_ERRORS: Final = 3.0
"""A difference within this many standard errors may be chance. It applies to workloads and to sampled times."""
STILL_SLOW_STEPS: Final = 8
"""The latest steps, which must still be slow, so that a finding ends soon after the rank recovers."""
ENOUGH_STEPS: Final = 200
"""This many slow steps have lasted long enough, whatever their time. A window of short steps may span too little."""
BLOCK_STEPS: Final = 8
"""The tests also run on means of this many steps, because a slow loader with N workers delays only every Nth step."""
MIN_BLOCKS: Final = 4
"""The fewest such means that make a slow run."""

# ---- Stragglers ----

MIN_COST_SHARE: Final = 0.02
"""Of a step: the least that a slow rank or a slow path must cost. Slowness that delays nobody is no incident."""
STRAGGLER_MARGINS: Final = (0.02, 0.05, 0.15)
"""Ratios above the peers' compute time that make a step a hit. A calm job shows the small, a noisy one the large."""
FAINT_SHIFT_RATIO: Final = 0.05
"""The slowdown that the more sensitive test on GPUs is aimed at. Without that test, the scorecard missed a 5%
straggler, since only some steps are timed."""
MIN_LOADER_DELAYS: Final = 6
"""Steps. Fewer delays by one rank's data loader are not yet a pattern."""
RARE_DELAY_SHARE: Final = 0.1
"""Of the steps. A run of loader delays reaches back as far as they are more frequent than this."""
MIN_RANK_BASELINE_STEPS: Final = 10
"""The first steps that give one rank's own past level. With fewer, it has no past to be compared with."""
TESTS_PER_SLOWISH_GPU: Final = 100
"""How often each slightly slow GPU is assumed to be tested for a change, since one will sooner or later seem to have
changed. Without this, the scorecard had a false ticket among unequal GPUs."""
MAX_MINOR_SUSPECTS: Final = 16
"""Ranks. Of those too little behind for a ticket, only this many are examined. A large job always has some."""
CPU_CONTENTION_SHARE: Final = 0.05
"""Of the time. Ranks that wait for a CPU for longer compete for cores, which can look like any other slowness."""
CPU_CONTENTION_WEIGHT: Final = 0.4
"""This much of the wait above that share is added to `straggler_ratio`. Ranks that share CPUs also share caches, so
they differ by more than their waits."""
TIME_PER_WORK_MULTIPLE: Final = 3
"""Larger inputs explain a relative excess in time up to this multiple of theirs, as time can outgrow size."""
MORE_WORK_RATIO: Final = 0.25
"""Inputs this much larger than the peers' explain any excess."""
SAME_SLOWNESS_SECONDS: Final = 30.0
"""Slowness that is found again within this time keeps its first onset, which a device's fault is compared with."""

# ---- A GPU that waits for its host ----

SAMPLING_BIAS_SHARE: Final = 0.15
"""The error allowed in a GPU's sampled idle time. The side thread samples when it gets the GIL, so not at random."""
CLEAR_MULTIPLE: Final = 4.0
"""One time or count is clearly more than another at this multiple. On GPU clocks, a small lag of a host looks large."""
BEST_STEPS_QUANTILE: Final = 0.1
"""The quantile that counts as a rank's best steps. A slow GPU is slow even in those, and a lagging host is not."""
BUSY_LINE_CHANCE: Final = 1e-7
"""The probability under which a host's samples at one line are no accident. It is tiny, as the top line is picked."""
STEPS_AROUND_ONSET: Final = 16
"""The steps after an onset, and half of those before it, that show whether this GPU alone began to wait then."""
MIN_STEPS_BEFORE_ONSET: Final = 8
"""With fewer steps before it, the onset is not in the window."""

# ---- Imbalance ----

IMBALANCE_STEPS: Final = 64
"""The latest steps, over which the division of work is measured."""
MAX_SHARE_OF_ONE_RANK: Final = 0.75
"""Of the time lost to each step's slowest rank. If one rank causes more, the slowest rank is not changing."""

# ---- The job against its own past ----

SLOWDOWN_MARGINS: Final = (0.1, 0.3)
"""Ratios above the baseline that make a step a hit. They exceed a straggler's, because shared noise does not cancel."""
NO_PEERS_MULTIPLE: Final = 3
"""Of `slow_seconds` and `excess_seconds`. With no peers to cancel shared noise, a change must be longer and larger."""
TRANSFER_CPU_WAIT_MULTIPLE: Final = 12
"""Of a rise in the training thread's wait for a CPU: what busy CPUs may add to transfers. Only that thread is measured.
With gloo's own threads a rank waited 3 to 4.5 times as long, and the waits of the ranks in one transfer add up."""
FIRST_LEVEL_STEPS: Final = 12
"""The first steps of the baseline, which give the level to test against. Later ones may already be slow."""
MIN_JOB_BASELINE_STEPS: Final = 8
"""The fewest baseline steps from before a slow run that it can be compared with."""
SLOW_TRANSFER_RATIO: Final = 0.5
"""The rise in a group's shortest collective times that counts as a slow network."""
CHEAP_PATH_MULTIPLE: Final = 2
"""Of that ratio and of `slow_steps`. A path with little of the traffic costs little, so it needs more proof."""
REPLAY_MULTIPLE: Final = 2
"""Of `straggler_ratio`, for a CUDA graph's replay. This test replaces the straggler's there, and has no peers."""

# ---- Devices ----

SAMPLE_SKEW_SECONDS: Final = 0.4
"""Added to `settle_seconds` before a new fault counts as one node's, as exporters do not sample at the same moment."""
REDISCOVERY_SECONDS: Final = 5.0
"""A new exporter needs a few samples to find a fault again, so until then it clears none. A port's first loss of its
link is also kept for this long after its second, or the verdict would have a gap."""
REPLACED_EXPORTER_SECONDS: Final = 60.0
"""An exporter that is this far behind another on the same node has gone, and its readings are dropped."""
RECONNECT_SECONDS: Final = 15.0
"""After a detector, the bus or the network was last missing, every healthy node has reported again within this time."""
CURRENT_FAULT_SECONDS: Final = 3.0
"""A fault that was last seen this close to its node's latest report is still going on."""
RARE_PORT_DOWN_SHARE: Final = 0.05
"""Of the nodes on which a port is up. If it is down on more, those are cabled differently by design."""
FAULT_AFTER_ONSET_SECONDS: Final = 15.0
"""A fault that began up to this long after slowness did may be its cause, since neither onset is known exactly."""
FAULT_AFTER_ONSET_STEPS: Final = 3
"""The same in steps, where those take longer."""
PORT_COUNTER_MULTIPLE: Final = 10
"""Retransmissions or congestion stand out at this multiple of the other nodes'. A busy fabric always has some."""
PORT_COUNTER_ONSET_SECONDS: Final = 30.0
"""They also count if they began within this time of the job's problem."""
PORT_COUNTER_SLACK_SECONDS: Final = 5.0
"""They do not count if they ended more than this before it. The two times come from different reports."""

# ---- Unused RDMA and NVLink ----

MIN_TRAFFIC_SECONDS: Final = 5.0
"""Byte counts are compared over at least this time, since steps and counters are not read at the same moment."""
MIN_TRAFFIC_BYTES: Final = 4e6
"""The least payload that is compared, so that it stands out from other traffic."""
BYTES_PER_ELEMENT: Final = 2
"""The smallest size of the types that models are trained in, so the payload is underestimated if anything."""
IPOIB_OVERHEAD_MULTIPLE: Final = 1.1
"""A port's counter includes the IP traffic that it carries, with headers. This multiple of that is taken off."""
IDLE_RDMA_SHARE: Final = 0.05
"""Of the payload. Ports that carry no more than this do not carry the job's collectives."""
TENSOR_PARALLEL_CALLS: Final = 4
"""Equal collectives in each step. An unnamed group with this many looks tensor-parallel: that repeats in each layer."""

# ---- Input, memory and the account of a run ----

LEAST_WAITING_QUANTILE: Final = 0.1
"""A job is input-bound if the ranks at this quantile wait for their loaders too. Otherwise it has stragglers."""
STILL_INPUT_BOUND_SHARE: Final = 0.6
"""Of `input_bound_ratio`. With one limit for both, a job near it would keep opening and resolving its incident."""
URGENT_MEMORY_SECONDS: Final = 1800.0
"""With less time until memory runs out, a ticket cannot wait for `memory_horizon_multiple`."""
URGENT_MEMORY_MULTIPLE: Final = 15.0
"""Replaces that multiple then. A warm-up of a minute that takes a few percent of the memory still raises nothing."""
MAX_MEMORY_CULPRITS: Final = 64
"""The most ranks that a verdict on growing memory lists. A leak in a script is on all of them."""
PAUSE_MULTIPLE: Final = 3.0
"""A step that is longer than usual by this many times its usual length holds a pause, which is no compute."""
LEAST_PAUSE_SECONDS: Final = 0.5
"""The same in seconds, since short steps vary by more than that multiple."""
MAX_UNSEEN_RANKS_SHARE: Final = 0.1
"""With more ranks not seen in a step, the others' waits count as `unseen`: they may be waiting for a straggler."""

# ---- When an incident resolves ----

STALL_CLEAR_SECONDS: Final = 1.0
"""How long a hang must be gone before it is resolved. It is short, because progress is proof."""
SLOWNESS_CLEAR_SECONDS: Final = 10.0
"""The same for slowness, so that a statistical test that wavers does not resolve and reopen its incident."""
CORRUPTION_CLEAR_SECONDS: Final = 10.0
"""The same for wrong numbers. It is longer than the wait for all ranks' checks of a new NaN."""
CONFIGURATION_CLEAR_SECONDS: Final = 60.0
"""The same for a misconfiguration or a heavy pipeline stage. A large job is checked for the first only every 30 s."""
DEVICE_CLEAR_SECONDS: Final = 10.0
"""How long a device must be read with no fault before its incident is resolved."""
CRASH_OPEN_SECONDS: Final = 600.0
"""How long a crash stays open if its job is not restarted. A job that has ended cannot show that it has recovered."""
HEALTHY_RESTART_SECONDS: Final = 60.0
"""A restart that has run for this long, and has made steps, resolves the crash before it."""
RECURRENCE_SECONDS: Final = 3600.0
"""A problem that returns within this time reopens its incident, so that one root cause stays one incident."""
ADOPTION_SECONDS: Final = 15.0
"""The time that exporters get to report to a restarted detector before the incidents that it took over may resolve."""
ABANDON_JOB_SECONDS: Final = 3600.0
"""A job with no report from any rank for this long is dropped, and its incidents end with it."""

# ---- Restart loops ----

RESTART_MEMORY_SECONDS: Final = 3600.0
"""An attempt that begins within this time of a failure is its restart. A later one starts a new count."""
NO_PROGRESS_SECONDS: Final = 300.0
"""Where steps are counted from each start, a failure at the same step is a loop only in an attempt this short. A job
with a leak also fails at one step, although it gets further every time."""

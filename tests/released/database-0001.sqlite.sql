BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE diagnoses (
	position INTEGER NOT NULL, 
	id VARCHAR(64) NOT NULL, 
	job VARCHAR(200) NOT NULL, 
	attempt INTEGER NOT NULL, 
	state VARCHAR(32) NOT NULL, 
	class VARCHAR(32) NOT NULL, 
	severity VARCHAR(32) NOT NULL, 
	body JSON NOT NULL, 
	PRIMARY KEY (position), 
	CONSTRAINT diagnoses_by_id UNIQUE (id)
);
INSERT INTO "diagnoses" VALUES(1,'2cb9f80421e1200c','llama-7b',0,'resolved','not_entered','warning','{"id": "2cb9f80421e1200c", "job": "llama-7b", "attempt": 0, "class": "not_entered", "cause": "stalled", "severity": "warning", "remedy": "investigate", "state": "resolved", "resolution": "job_ended", "started_at": "2023-11-14T22:14:52Z", "detected_at": "2023-11-14T22:15:00Z", "updated_at": "2023-11-14T22:16:40Z", "resolved_at": "2023-11-14T22:16:40Z", "culprits": [{"rank": 1, "host": "node0", "pid": null, "gpu": null, "gpu_index": null, "pci": null, "nic": null, "stack": null}], "suspects": [], "waiting": [0], "communicator": "group0", "slowdown": null, "summary": "Rank 1 on node0 has not entered all_reduce 1 of group0; 1 rank has waited 8 s.", "evidence": ["Rank 1 waits for nobody and has made no call for 8 s.", "Rank 0 entered all_reduce 1 of group0."], "path": ["Is an operation stuck? Yes: all_reduce 1 of group0, for 8 s (the limit is 5 s).", "Do the ranks disagree on a call? No.", "Where do the waits end? At rank 1.", "What state is rank 1 in? It waits for nobody and has made no call for 8 s."], "action": "Try `py-spy dump --pid PID` on node0 to see where it is stuck. The waiting ranks are not at fault."}');
INSERT INTO "diagnoses" VALUES(2,'f5e665593710afe0','llama-7b',1,'open','not_entered','warning','{"id": "f5e665593710afe0", "job": "llama-7b", "attempt": 1, "class": "not_entered", "cause": "stalled", "severity": "warning", "remedy": "investigate", "state": "open", "resolution": null, "started_at": "2023-11-14T22:24:52Z", "detected_at": "2023-11-14T22:25:00Z", "updated_at": "2023-11-14T22:25:00Z", "resolved_at": null, "culprits": [{"rank": 1, "host": "node0", "pid": null, "gpu": null, "gpu_index": null, "pci": null, "nic": null, "stack": null}], "suspects": [], "waiting": [0], "communicator": "group0", "slowdown": null, "summary": "Rank 1 on node0 has not entered all_reduce 1 of group0; 1 rank has waited 8 s.", "evidence": ["Rank 1 waits for nobody and has made no call for 8 s.", "Rank 0 entered all_reduce 1 of group0."], "path": ["Is an operation stuck? Yes: all_reduce 1 of group0, for 8 s (the limit is 5 s).", "Do the ranks disagree on a call? No.", "Where do the waits end? At rank 1.", "What state is rank 1 in? It waits for nobody and has made no call for 8 s."], "action": "Try `py-spy dump --pid PID` on node0 to see where it is stuck. The waiting ranks are not at fault."}');
CREATE TABLE jobs (
	position INTEGER NOT NULL, 
	job VARCHAR(200) NOT NULL, 
	attempt INTEGER NOT NULL, 
	state VARCHAR(32) NOT NULL, 
	ended_at DATETIME, 
	launch VARCHAR(200) NOT NULL, 
	processes JSON NOT NULL, 
	body JSON NOT NULL, 
	PRIMARY KEY (position), 
	CONSTRAINT jobs_by_key UNIQUE (job, attempt)
);
INSERT INTO "jobs" VALUES(1,'llama-7b',0,'ended','2023-11-14 22:16:40.000000','launch','{"0": "8000000000000000", "1": "8000000000000001"}','{"schema": 1, "job": "llama-7b", "name": "llam\u00e1", "attempt": 0, "user": "train", "world_size": 2, "ranks_seen": 2, "operations": 824, "dropped_records": 0, "blind_spots": [], "state": "ended", "started_at": "2023-11-14T22:13:20Z", "ended_at": "2023-11-14T22:16:40Z"}');
INSERT INTO "jobs" VALUES(2,'llama-7b',1,'running',NULL,'launch','{"0": "800000000000000a", "1": "800000000000000b"}','{"schema": 1, "job": "llama-7b", "name": "llam\u00e1", "attempt": 1, "user": "train", "world_size": 2, "ranks_seen": 2, "operations": 824, "dropped_records": 0, "blind_spots": [], "state": "running", "started_at": "2023-11-14T22:23:20Z", "ended_at": null}');
CREATE INDEX diagnoses_by_job ON diagnoses (job, attempt);
COMMIT;

BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0004');
CREATE TABLE convictions (
	id VARCHAR(64) NOT NULL, 
	host TEXT NOT NULL, 
	job VARCHAR(200) NOT NULL, 
	attempt INTEGER NOT NULL, 
	state VARCHAR(32) NOT NULL, 
	class VARCHAR(32) NOT NULL, 
	cause TEXT NOT NULL, 
	remedy TEXT NOT NULL, 
	detected_at DOUBLE NOT NULL, 
	PRIMARY KEY (id, host)
);
INSERT INTO "convictions" VALUES('bd1cfa19bc6e423f','node','llama-7b',0,'resolved','not_entered','stalled','investigate',1798757984.0);
INSERT INTO "convictions" VALUES('3386317ed7617502','node','llama-7b',1,'open','not_entered','stalled','investigate',1798757984.0);
CREATE TABLE diagnoses (
	position INTEGER NOT NULL, 
	id VARCHAR(64) NOT NULL, 
	job VARCHAR(200) NOT NULL, 
	attempt INTEGER NOT NULL, 
	state VARCHAR(32) NOT NULL, 
	class VARCHAR(32) NOT NULL, 
	severity VARCHAR(32) NOT NULL, 
	body JSON NOT NULL, cause TEXT, remedy TEXT, 
	PRIMARY KEY (position), 
	CONSTRAINT diagnoses_by_id UNIQUE (id)
);
INSERT INTO "diagnoses" VALUES(1,'bd1cfa19bc6e423f','llama-7b',0,'resolved','not_entered','warning','{"id":"bd1cfa19bc6e423f","job":"llama-7b","attempt":0,"class":"not_entered","cause":"stalled","severity":"warning","remedy":"investigate","state":"resolved","resolution":"job_ended","started_at":"2026-12-31T22:59:24Z","detected_at":"2026-12-31T22:59:44Z","updated_at":"2026-12-31T22:59:44Z","resolved_at":"2026-12-31T22:59:44Z","culprits":[{"rank":1,"host":"node","pid":null,"gpu":null,"gpu_index":null,"pci":null,"nic":null,"stack":null}],"suspects":[],"waiting":[0],"communicator":"communicator 00000000","slowdown":null,"summary":"Rank 1 on node has not entered all_reduce 5 of communicator 00000000; 1 rank has waited 20 s.","evidence":["Rank 1 waits for nobody and has made no call for 20 s.","Rank 0 entered all_reduce 5 of communicator 00000000."],"path":["Is an operation stuck? Yes: all_reduce 5 of communicator 00000000, for 20 s (the limit is 5 s).","Do the ranks disagree on a call? No.","Where do the waits end? At rank 1.","What state is rank 1 in? It waits for nobody and has made no call for 20 s."],"action":"Try `py-spy dump --pid PID` on node to see where it is stuck. The waiting ranks are not at fault.","waits":[{"depth":1,"ranks":{"count":1,"spans":[[0,0]]},"operation":"all_reduce 5 of communicator 00000000","operations":1,"awaited":{"count":1,"spans":[[1,1]]}}]}','stalled','investigate');
INSERT INTO "diagnoses" VALUES(2,'3386317ed7617502','llama-7b',1,'open','not_entered','warning','{"id":"3386317ed7617502","job":"llama-7b","attempt":1,"class":"not_entered","cause":"stalled","severity":"warning","remedy":"investigate","state":"open","resolution":null,"started_at":"2026-12-31T22:59:24Z","detected_at":"2026-12-31T22:59:44Z","updated_at":"2026-12-31T22:59:44Z","resolved_at":null,"culprits":[{"rank":1,"host":"node","pid":null,"gpu":null,"gpu_index":null,"pci":null,"nic":null,"stack":null}],"suspects":[],"waiting":[0],"communicator":"communicator 00000000","slowdown":null,"summary":"Rank 1 on node has not entered all_reduce 5 of communicator 00000000; 1 rank has waited 20 s.","evidence":["Rank 1 waits for nobody and has made no call for 20 s.","Rank 0 entered all_reduce 5 of communicator 00000000."],"path":["Is an operation stuck? Yes: all_reduce 5 of communicator 00000000, for 20 s (the limit is 5 s).","Do the ranks disagree on a call? No.","Where do the waits end? At rank 1.","What state is rank 1 in? It waits for nobody and has made no call for 20 s."],"action":"Try `py-spy dump --pid PID` on node to see where it is stuck. The waiting ranks are not at fault.","waits":[{"depth":1,"ranks":{"count":1,"spans":[[0,0]]},"operation":"all_reduce 5 of communicator 00000000","operations":1,"awaited":{"count":1,"spans":[[1,1]]}}]}','stalled','investigate');
CREATE TABLE "jobs" (
	position INTEGER NOT NULL, 
	job VARCHAR(200) NOT NULL, 
	attempt INTEGER NOT NULL, 
	state VARCHAR(32) NOT NULL, 
	ended_at DATETIME, 
	launch VARCHAR(200) NOT NULL, 
	body JSON NOT NULL, 
	owner TEXT, 
	written_at DOUBLE DEFAULT '0' NOT NULL, patience_s DOUBLE DEFAULT '0' NOT NULL, name TEXT, user TEXT, 
	PRIMARY KEY (position), 
	CONSTRAINT jobs_by_key UNIQUE (job, attempt)
);
INSERT INTO "jobs" VALUES(1,'llama-7b',0,'ended','2026-12-31 22:59:44.000000','launch','{"schema":1,"job":"llama-7b","name":null,"attempt":0,"user":null,"world_size":2,"ranks_seen":2,"operations":8,"dropped_records":0,"blind_spots":[],"state":"ended","started_at":"2026-12-31T22:43:04Z","ended_at":"2026-12-31T22:59:44Z","time":{"seconds":0.0,"steps":null,"step_seconds":null,"shares":null,"step_parts":null,"hidden_share":null,"fixes":[],"bandwidths":[],"more_bandwidths":0,"gpu_hours":0.5556,"lost_gpu_hours":0.01111,"not_computing_gpu_hours":0.01111,"notes":["No whole step has been timed. That takes a few steps, and agents of this release or a later one."]}}','node/4026531836/1000 4242 1 0123456789abcdef',1.79875798496876478189e+09,5.0,NULL,NULL);
INSERT INTO "jobs" VALUES(2,'llama-7b',1,'running',NULL,'launch','{"schema":1,"job":"llama-7b","name":null,"attempt":1,"user":null,"world_size":2,"ranks_seen":2,"operations":8,"dropped_records":0,"blind_spots":[],"state":"running","started_at":"2026-12-31T22:43:04Z","ended_at":null,"time":null}','node/4026531836/1000 4242 1 0123456789abcdef',1.79875798499975919726e+09,5.0,NULL,NULL);
CREATE TABLE processes (
	job VARCHAR(200) NOT NULL, 
	attempt INTEGER NOT NULL, 
	by_rank JSON NOT NULL, 
	PRIMARY KEY (job, attempt)
);
INSERT INTO "processes" VALUES('llama-7b',0,'{"0":"8000000000000000","1":"8000000000000001"}');
INSERT INTO "processes" VALUES('llama-7b',1,'{"0":"800000000000000a","1":"800000000000000b"}');
CREATE INDEX diagnoses_by_job ON diagnoses (job, attempt);
CREATE INDEX jobs_by_state ON jobs (state, written_at);
CREATE INDEX convictions_by_host ON convictions (host, detected_at);
CREATE INDEX convictions_by_job ON convictions (job, attempt);
COMMIT;

CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.convictions (
    id character varying(64) NOT NULL,
    host text NOT NULL,
    job character varying(200) NOT NULL,
    attempt integer NOT NULL,
    state character varying(32) NOT NULL,
    class character varying(32) NOT NULL,
    cause text NOT NULL,
    remedy text NOT NULL,
    detected_at double precision NOT NULL
);
CREATE TABLE public.diagnoses (
    "position" bigint NOT NULL,
    id character varying(64) NOT NULL,
    job character varying(200) NOT NULL,
    attempt integer NOT NULL,
    state character varying(32) NOT NULL,
    class character varying(32) NOT NULL,
    severity character varying(32) NOT NULL,
    body json NOT NULL,
    cause text,
    remedy text
);
CREATE SEQUENCE public.diagnoses_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.diagnoses_position_seq OWNED BY public.diagnoses."position";
CREATE TABLE public.jobs (
    "position" bigint NOT NULL,
    job character varying(200) NOT NULL,
    attempt integer NOT NULL,
    state character varying(32) NOT NULL,
    ended_at timestamp with time zone,
    launch character varying(200) NOT NULL,
    body json NOT NULL,
    owner text,
    written_at double precision DEFAULT '0'::double precision NOT NULL,
    patience_s double precision DEFAULT '0'::double precision NOT NULL,
    name text,
    "user" text
);
CREATE SEQUENCE public.jobs_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.jobs_position_seq OWNED BY public.jobs."position";
CREATE TABLE public.processes (
    job character varying(200) NOT NULL,
    attempt integer NOT NULL,
    by_rank json NOT NULL
);
ALTER TABLE ONLY public.diagnoses ALTER COLUMN "position" SET DEFAULT nextval('public.diagnoses_position_seq'::regclass);
ALTER TABLE ONLY public.jobs ALTER COLUMN "position" SET DEFAULT nextval('public.jobs_position_seq'::regclass);
INSERT INTO public.alembic_version VALUES ('0004');
INSERT INTO public.convictions VALUES ('bd1cfa19bc6e423f', 'node', 'llama-7b', 0, 'resolved', 'not_entered', 'stalled', 'investigate', 1798757986);
INSERT INTO public.convictions VALUES ('3386317ed7617502', 'node', 'llama-7b', 1, 'open', 'not_entered', 'stalled', 'investigate', 1798757986);
INSERT INTO public.diagnoses VALUES (1, 'bd1cfa19bc6e423f', 'llama-7b', 0, 'resolved', 'not_entered', 'warning', '{"id":"bd1cfa19bc6e423f","job":"llama-7b","attempt":0,"class":"not_entered","cause":"stalled","severity":"warning","remedy":"investigate","state":"resolved","resolution":"job_ended","started_at":"2026-12-31T22:59:26Z","detected_at":"2026-12-31T22:59:46Z","updated_at":"2026-12-31T22:59:46Z","resolved_at":"2026-12-31T22:59:46Z","culprits":[{"rank":1,"host":"node","pid":null,"gpu":null,"gpu_index":null,"pci":null,"nic":null,"stack":null}],"suspects":[],"waiting":[0],"communicator":"communicator 00000000","slowdown":null,"summary":"Rank 1 on node has not entered all_reduce 5 of communicator 00000000; 1 rank has waited 20 s.","evidence":["Rank 1 waits for nobody and has made no call for 20 s.","Rank 0 entered all_reduce 5 of communicator 00000000."],"path":["Is an operation stuck? Yes: all_reduce 5 of communicator 00000000, for 20 s (the limit is 5 s).","Do the ranks disagree on a call? No.","Where do the waits end? At rank 1.","What state is rank 1 in? It waits for nobody and has made no call for 20 s."],"action":"Try `py-spy dump --pid PID` on node to see where it is stuck. The waiting ranks are not at fault.","waits":[{"depth":1,"ranks":{"count":1,"spans":[[0,0]]},"operation":"all_reduce 5 of communicator 00000000","operations":1,"awaited":{"count":1,"spans":[[1,1]]}}]}', 'stalled', 'investigate');
INSERT INTO public.diagnoses VALUES (2, '3386317ed7617502', 'llama-7b', 1, 'open', 'not_entered', 'warning', '{"id":"3386317ed7617502","job":"llama-7b","attempt":1,"class":"not_entered","cause":"stalled","severity":"warning","remedy":"investigate","state":"open","resolution":null,"started_at":"2026-12-31T22:59:26Z","detected_at":"2026-12-31T22:59:46Z","updated_at":"2026-12-31T22:59:46Z","resolved_at":null,"culprits":[{"rank":1,"host":"node","pid":null,"gpu":null,"gpu_index":null,"pci":null,"nic":null,"stack":null}],"suspects":[],"waiting":[0],"communicator":"communicator 00000000","slowdown":null,"summary":"Rank 1 on node has not entered all_reduce 5 of communicator 00000000; 1 rank has waited 20 s.","evidence":["Rank 1 waits for nobody and has made no call for 20 s.","Rank 0 entered all_reduce 5 of communicator 00000000."],"path":["Is an operation stuck? Yes: all_reduce 5 of communicator 00000000, for 20 s (the limit is 5 s).","Do the ranks disagree on a call? No.","Where do the waits end? At rank 1.","What state is rank 1 in? It waits for nobody and has made no call for 20 s."],"action":"Try `py-spy dump --pid PID` on node to see where it is stuck. The waiting ranks are not at fault.","waits":[{"depth":1,"ranks":{"count":1,"spans":[[0,0]]},"operation":"all_reduce 5 of communicator 00000000","operations":1,"awaited":{"count":1,"spans":[[1,1]]}}]}', 'stalled', 'investigate');
INSERT INTO public.jobs VALUES (1, 'llama-7b', 0, 'ended', '2026-12-31 22:59:46+00', 'launch', '{"schema":1,"job":"llama-7b","name":null,"attempt":0,"user":null,"world_size":2,"ranks_seen":2,"operations":8,"dropped_records":0,"blind_spots":[],"state":"ended","started_at":"2026-12-31T22:43:06Z","ended_at":"2026-12-31T22:59:46Z","time":{"seconds":0.0,"steps":null,"step_seconds":null,"shares":null,"step_parts":null,"hidden_share":null,"fixes":[],"bandwidths":[],"more_bandwidths":0,"gpu_hours":0.5556,"lost_gpu_hours":0.01111,"not_computing_gpu_hours":0.01111,"notes":["No whole step has been timed. That takes a few steps, and agents of this release or a later one."]}}', 'node/4026531836/1000 4242 1 0123456789abcdef', 1798757986.079644, 5, NULL, NULL);
INSERT INTO public.jobs VALUES (2, 'llama-7b', 1, 'running', NULL, 'launch', '{"schema":1,"job":"llama-7b","name":null,"attempt":1,"user":null,"world_size":2,"ranks_seen":2,"operations":8,"dropped_records":0,"blind_spots":[],"state":"running","started_at":"2026-12-31T22:43:06Z","ended_at":null,"time":null}', 'node/4026531836/1000 4242 1 0123456789abcdef', 1798757986.117596, 5, NULL, NULL);
INSERT INTO public.processes VALUES ('llama-7b', 0, '{"0":"8000000000000000","1":"8000000000000001"}');
INSERT INTO public.processes VALUES ('llama-7b', 1, '{"0":"800000000000000a","1":"800000000000000b"}');
SELECT pg_catalog.setval('public.diagnoses_position_seq', 2, true);
SELECT pg_catalog.setval('public.jobs_position_seq', 2, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.convictions
    ADD CONSTRAINT convictions_pkey PRIMARY KEY (id, host);
ALTER TABLE ONLY public.diagnoses
    ADD CONSTRAINT diagnoses_by_id UNIQUE (id);
ALTER TABLE ONLY public.diagnoses
    ADD CONSTRAINT diagnoses_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_by_key UNIQUE (job, attempt);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY public.processes
    ADD CONSTRAINT processes_pkey PRIMARY KEY (job, attempt);
CREATE INDEX convictions_by_host ON public.convictions USING btree (host, detected_at);
CREATE INDEX convictions_by_job ON public.convictions USING btree (job, attempt);
CREATE INDEX diagnoses_by_job ON public.diagnoses USING btree (job, attempt);
CREATE INDEX jobs_by_state ON public.jobs USING btree (state, written_at);

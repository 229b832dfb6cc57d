SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.diagnoses (
    "position" bigint NOT NULL,
    id character varying(64) NOT NULL,
    job character varying(200) NOT NULL,
    attempt integer NOT NULL,
    state character varying(32) NOT NULL,
    class character varying(32) NOT NULL,
    severity character varying(32) NOT NULL,
    body json NOT NULL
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
    processes json NOT NULL,
    body json NOT NULL
);
CREATE SEQUENCE public.jobs_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.jobs_position_seq OWNED BY public.jobs."position";
ALTER TABLE ONLY public.diagnoses ALTER COLUMN "position" SET DEFAULT nextval('public.diagnoses_position_seq'::regclass);
ALTER TABLE ONLY public.jobs ALTER COLUMN "position" SET DEFAULT nextval('public.jobs_position_seq'::regclass);
INSERT INTO public.alembic_version VALUES ('0001');
INSERT INTO public.diagnoses VALUES (1, '2cb9f80421e1200c', 'llama-7b', 0, 'resolved', 'not_entered', 'warning', '{"id": "2cb9f80421e1200c", "job": "llama-7b", "attempt": 0, "class": "not_entered", "cause": "stalled", "severity": "warning", "remedy": "investigate", "state": "resolved", "resolution": "job_ended", "started_at": "2023-11-14T22:14:52Z", "detected_at": "2023-11-14T22:15:00Z", "updated_at": "2023-11-14T22:16:40Z", "resolved_at": "2023-11-14T22:16:40Z", "culprits": [{"rank": 1, "host": "node0", "pid": null, "gpu": null, "gpu_index": null, "pci": null, "nic": null, "stack": null}], "suspects": [], "waiting": [0], "communicator": "group0", "slowdown": null, "summary": "Rank 1 on node0 has not entered all_reduce 1 of group0; 1 rank has waited 8 s.", "evidence": ["Rank 1 waits for nobody and has made no call for 8 s.", "Rank 0 entered all_reduce 1 of group0."], "path": ["Is an operation stuck? Yes: all_reduce 1 of group0, for 8 s (the limit is 5 s).", "Do the ranks disagree on a call? No.", "Where do the waits end? At rank 1.", "What state is rank 1 in? It waits for nobody and has made no call for 8 s."], "action": "Try `py-spy dump --pid PID` on node0 to see where it is stuck. The waiting ranks are not at fault."}');
INSERT INTO public.diagnoses VALUES (2, 'f5e665593710afe0', 'llama-7b', 1, 'open', 'not_entered', 'warning', '{"id": "f5e665593710afe0", "job": "llama-7b", "attempt": 1, "class": "not_entered", "cause": "stalled", "severity": "warning", "remedy": "investigate", "state": "open", "resolution": null, "started_at": "2023-11-14T22:24:52Z", "detected_at": "2023-11-14T22:25:00Z", "updated_at": "2023-11-14T22:25:00Z", "resolved_at": null, "culprits": [{"rank": 1, "host": "node0", "pid": null, "gpu": null, "gpu_index": null, "pci": null, "nic": null, "stack": null}], "suspects": [], "waiting": [0], "communicator": "group0", "slowdown": null, "summary": "Rank 1 on node0 has not entered all_reduce 1 of group0; 1 rank has waited 8 s.", "evidence": ["Rank 1 waits for nobody and has made no call for 8 s.", "Rank 0 entered all_reduce 1 of group0."], "path": ["Is an operation stuck? Yes: all_reduce 1 of group0, for 8 s (the limit is 5 s).", "Do the ranks disagree on a call? No.", "Where do the waits end? At rank 1.", "What state is rank 1 in? It waits for nobody and has made no call for 8 s."], "action": "Try `py-spy dump --pid PID` on node0 to see where it is stuck. The waiting ranks are not at fault."}');
INSERT INTO public.jobs VALUES (1, 'llama-7b', 0, 'ended', '2023-11-14 22:16:40+00', 'launch', '{"0": "8000000000000000", "1": "8000000000000001"}', '{"schema": 1, "job": "llama-7b", "name": "llam\u00e1", "attempt": 0, "user": "train", "world_size": 2, "ranks_seen": 2, "operations": 824, "dropped_records": 0, "blind_spots": [], "state": "ended", "started_at": "2023-11-14T22:13:20Z", "ended_at": "2023-11-14T22:16:40Z"}');
INSERT INTO public.jobs VALUES (2, 'llama-7b', 1, 'running', NULL, 'launch', '{"0": "800000000000000a", "1": "800000000000000b"}', '{"schema": 1, "job": "llama-7b", "name": "llam\u00e1", "attempt": 1, "user": "train", "world_size": 2, "ranks_seen": 2, "operations": 824, "dropped_records": 0, "blind_spots": [], "state": "running", "started_at": "2023-11-14T22:23:20Z", "ended_at": null}');
SELECT pg_catalog.setval('public.diagnoses_position_seq', 2, true);
SELECT pg_catalog.setval('public.jobs_position_seq', 2, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.diagnoses
    ADD CONSTRAINT diagnoses_by_id UNIQUE (id);
ALTER TABLE ONLY public.diagnoses
    ADD CONSTRAINT diagnoses_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_by_key UNIQUE (job, attempt);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY ("position");
CREATE INDEX diagnoses_by_job ON public.diagnoses USING btree (job, attempt);

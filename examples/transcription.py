"""Whisper with beams and timestamps: `python transcription.py [FILE]`. Reading a file needs ffmpeg."""

import sys

import numpy as np
from transformers import pipeline

import hf_fastdecode as fd

transcriber = pipeline("automatic-speech-recognition", model="openai/whisper-tiny")
fd.patch(transcriber.model)

time = np.arange(32000, dtype=np.float32) / 16000
sound = sys.argv[1] if len(sys.argv) > 1 else np.sin(2 * np.pi * 220 * time * (1 + time))  # or else a rising tone

result = transcriber(sound, return_timestamps=True, generate_kwargs={"num_beams": 5, "no_repeat_ngram_size": 4})
for chunk in result["chunks"]:
    print(*chunk["timestamp"], chunk["text"])
print(fd.last_run(transcriber.model))

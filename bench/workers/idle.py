import os
import time

os.write(1, b"idle\n")
time.sleep(3600)
